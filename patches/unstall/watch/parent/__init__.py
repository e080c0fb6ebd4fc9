"""`unstall run --wait`: the parent that keeps a container or a Slurm task alive until a verdict is out."""
