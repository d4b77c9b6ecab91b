"""Every use of a private TensorFlow, TF-Agents or Reverb API, each with its reason."""
