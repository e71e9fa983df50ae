"""Fine-tune distilgpt2 on short reviews. The second command gives the stop token five times the weight.

accelerate launch examples/sft.py
accelerate launch examples/sft.py --critical_tokens "<|endoftext|>" --critical_alpha 5
"""

from trl_ext.cli.supervised import sft

if __name__ == "__main__":
    sft()
