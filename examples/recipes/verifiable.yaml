# Rewards that can be checked, with VAPO's critic warm-up and clip-higher (arXiv 2504.05118) at a batch size for one device.
#
#   trl-ext ppo --config examples/recipes/verifiable.yaml --model_name_or_path MODEL --dataset_name problems.jsonl
#
# The dataset has `prompt` and `answer` columns, and its prompts ask for <think> and <answer> tags.
reward_funcs: [think_answer]
critic: separate
beta: 0.0
reward_normalization: none  # already between 0 and 1
critic_warmup_steps: 10
lam: 1.0  # VAPO's adaptive lambda learnt far less on a long task: see docs/learning.md
epsilon: 0.2
epsilon_high: 0.28  # clip-higher: unlikely tokens may gain more
num_generations: 4
num_iterations: 1
value_num_iterations: 2
generation_batch_size: 64
per_device_train_batch_size: 16
max_completion_length: 512
learning_rate: 1.0e-6
value_learning_rate: 2.0e-6
lr_scheduler_type: constant
