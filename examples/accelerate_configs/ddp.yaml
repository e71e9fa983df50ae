# Every GPU holds every model whole.
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
