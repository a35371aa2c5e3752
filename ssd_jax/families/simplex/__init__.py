"""SSD-LM (Han, Kumar and Tsvetkov, arXiv 2210.17432): diffusion on the vocabulary simplex."""
