"""Starting the workers of a job: on this machine, under `torchrun`, or with Ray Train."""
