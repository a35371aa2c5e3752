"""What is kept on disk: run directories, exported models, and weights in other formats."""
