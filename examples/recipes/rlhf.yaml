# Classic RLHF (InstructGPT, arXiv 2203.02155): a reward model, a KL penalty in the reward, and a separate critic.
#
#   trl-ext ppo --config examples/recipes/rlhf.yaml --model_name_or_path SFT_MODEL --dataset_name prompts.jsonl \
#       --reward_model_name_or_path REWARD_MODEL --value_model_name_or_path REWARD_MODEL
#
# Start the critic from the reward model only if that shares the policy's tokenizer.
critic: separate
beta: 0.05
kl_estimator: k1
kl_placement: reward
reward_normalization: running
reward_clip: 5.0
missing_eos_penalty: 1.0
gamma: 1.0
lam: 0.95  # for a critic that starts from the reward model. Otherwise try 1.0
epsilon: 0.2
num_iterations: 2
generation_batch_size: 64
per_device_train_batch_size: 16
max_completion_length: 256
learning_rate: 3.0e-6
value_learning_rate: 1.0e-5
