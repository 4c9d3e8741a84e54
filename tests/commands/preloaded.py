"""What the fork server imports once, so that a forked run starts at once."""

import gc

import pytest  # noqa: F401  (a child imports the main script again)
import transformers.models.llama.modeling_llama  # noqa: F401

import rollwright.chat.loading
import rollwright.commands
import rollwright.deployment.local  # noqa: F401

gc.freeze()  # or each child's first full collection would copy every page
