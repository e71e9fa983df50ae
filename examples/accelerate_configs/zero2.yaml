# DeepSpeed ZeRO-2: the policy's gradients and optimiser states are spread over the GPUs.
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  zero3_init_flag: false
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  offload_optimizer_device: none
  offload_param_device: none
  deepspeed_multinode_launcher: standard
num_machines: 1
num_processes: 8
