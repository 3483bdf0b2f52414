"""What every stage may use: disposable processes, progress, and the kernel cache."""
