"""Privacy encoders for Hugging Face text models: the client, training and the audit."""
