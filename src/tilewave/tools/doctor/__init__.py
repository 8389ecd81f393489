"""What is installed, which path is live, and what to mend. It works without PyTorch."""
