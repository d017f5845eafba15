"""The benchmarks that scripts/bench runs. Each sets Fanfold beside its baselines in one run."""
