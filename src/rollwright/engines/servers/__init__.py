"""What vLLM, SGLang and LMDeploy have in common: launching a server, calling it, and checking its replies."""
