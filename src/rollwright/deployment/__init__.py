"""Where the learner and the engines run: in this process, or on a cluster."""
