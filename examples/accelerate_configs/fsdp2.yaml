# Weights, gradients and optimiser states are spread over the GPUs.
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
num_machines: 1
num_processes: 8
