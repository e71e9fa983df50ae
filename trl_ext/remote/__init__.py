"""Training with other machines: Ray, and Tinker services. The core imports these only when asked to use them."""
