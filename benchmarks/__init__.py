"""Run each as `python -m benchmarks.NAME`. Results go to `runs/`, or to `--out`."""
