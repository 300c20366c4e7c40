"""The workloads in other libraries, on the weights that pm_vae starts from."""
