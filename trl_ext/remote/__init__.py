"""Training with other machines: Ray Train's learners, and Tinker services. The core never imports these."""
