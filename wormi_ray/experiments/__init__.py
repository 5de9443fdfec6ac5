"""The experiments of both papers, each as one resumable command."""
