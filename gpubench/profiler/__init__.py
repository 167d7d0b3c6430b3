"""Where a program's GPU time goes."""
