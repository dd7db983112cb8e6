"""What users declare: the application, its supervisors and its limits."""
