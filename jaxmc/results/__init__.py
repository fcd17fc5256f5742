"""What is made of the draws: the verdict, the summary and exports."""
