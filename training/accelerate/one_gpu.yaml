# hf-vit picks the precision itself; change it with --dtype.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
