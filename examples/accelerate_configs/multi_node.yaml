# FSDP2 over two machines that share the output folder. On each of them:
#
#   accelerate launch --config_file multi_node.yaml --machine_rank RANK --main_process_ip ADDRESS_OF_RANK_0 examples/ppo.py
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
