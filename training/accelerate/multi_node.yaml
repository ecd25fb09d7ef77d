# Run on every node, with its own --machine_rank and the first node's --main_process_ip.
# DATA and --out must be on storage that all nodes share.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
