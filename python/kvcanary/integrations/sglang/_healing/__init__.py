"""What `KVCANARY=` puts into SGLang: the Guard, on the engine layer."""
