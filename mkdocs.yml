site_name: trl-ext
site_description: Fast actor-critic PPO for language models, on top of Hugging Face TRL
theme:
  name: material
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
nav:
  - Quick start: index.md
  - PPO: ppo.md
  - Critics: critics.md
  - Rewards: rewards.md
  - Metrics and evaluation: metrics.md
  - Saving and resuming: checkpoints.md
  - GRPO: grpo.md
  - SFT and distillation: sft.md
  - DPO: dpo.md
  - How it works: architecture.md
  - Benchmarks: benchmarks.md
