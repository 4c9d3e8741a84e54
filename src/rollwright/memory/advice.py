"""Put a memory plan into words: what it has chosen, or why the run does not fit and what would."""

from rollwright.engines.backends import SERVERS
from rollwright.engines.servers.backend import as_flags
from rollwright.memory.plan import MemoryPlan
from rollwright.memory.remedies import Remedy, remedies
from rollwright.memory.server import ServerEstimate


def size_text(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{max(1, count / 1e6):.0f} MB"


def describe(plan: MemoryPlan) -> str:
    """Return one line on a plan that fits."""
    estimate, choices = plan.estimate, []
    if not estimate.config.batches.sample_only:
        recomputed = {False: "", "partly": ", partly recomputed", True: ", recomputed"}[plan.recompute]
        choices.append(f"micro-batches of {plan.micro_batch_tokens:,} tokens{recomputed}")
    if estimate.sizes_cache:
        choices.append(f"a cache for {plan.running:,} of {estimate.in_flight:,} rollouts at their full length")
    if plan.sizes_server and (cache := plan.server_cache) is not None:
        engine = estimate.config.engine
        flags = SERVERS[engine.name].cache_flags(engine, cache)
        given = as_flags({name: engine.flags.get(name, value) for name, value in flags.items()})
        choices.append(f"a cache of {size_text(cache.nbytes)} on each GPU ({' '.join(given)})")
    room = "" if estimate.target.memory is None else f" of {size_text(estimate.target.memory)}"
    return f"up to {size_text(plan.peak)}{room}" + (f", with {' and '.join(choices)}" if choices else "")


def explain_misfit(plan: MemoryPlan) -> str:
    """Return the error for a plan that does not fit, with the changes that would."""
    lines = [_shortfall(plan)]
    if found := remedies(plan):
        lines.append("Any one of these would fit, the smallest change first:")
        lines += [f"  {describe_remedy(remedy)}" for remedy in found]
    else:
        split = ", or a server with engine.tp to split it" if plan.estimate.target.device == "cuda" else ""
        lines.append(f"Neither LoRA, 4 bits nor shorter answers would make it fit. It needs a smaller model{split}.")
    if plan.estimate.target.device == "cpu" and plan.estimate.config.model.memory_gb is None:
        lines.append("To go ahead all the same, with swap, set model.memory_gb above what is free.")
    return "\n".join(lines)


def describe_remedy(remedy: Remedy) -> str:
    """Return the flags that make the change, and the hardware that it takes."""
    settings, cluster = remedy.settings, remedy.plan.estimate.config.cluster
    flags = [f"--{key.replace('_', '-')} {str(value).lower()}" for key, value in settings.items() if value is not None]
    parts = [" ".join(flags)] if flags else []
    if unset := [key for key, value in settings.items() if value is None]:
        parts.append(f"no {' or '.join(unset)} set")
    if "cluster.learners" in settings:
        gpus = cluster.gpus(cluster.engines * remedy.plan.estimate.config.engine.gpus)
        host = sum(need.items.get("optimizer", 0) for need in remedy.plan.on_host()) * cluster.sizes.ranks
        parts.append(f"{gpus} GPUs" + (f" and {size_text(host)} of CPU memory" if host else ""))
    return ", with ".join(parts)


def _shortfall(plan: MemoryPlan) -> str:
    estimate = plan.estimate
    if not (needs := [need for need in plan.on_device() if not need.fits]):
        needed = size_text(estimate.least_cache * estimate.token_bytes)
        return f"One rollout needs a cache of {needed}, which is more than engine.cache_gb."
    need, cap = max(needs, key=lambda each: each.total), estimate.config.model.memory_gb
    assert need.free is not None
    items = ", ".join(f"{name} {size_text(size)}" for name, size in need.items.items() if size > need.total // 100)
    is_capped = cap is not None and need.free >= int(cap * 1e9)
    room = f"{size_text(need.free)} {'is allowed by model.memory_gb' if is_capped else 'is free'}"
    text = f"The run needs at least {size_text(need.total)} of {need.what} ({items}), and {room}."
    if "cache" in need.items and plan.server_cache is not None and (server := ServerEstimate(estimate)).share:
        text += f" Take {server.backend.share_option} out of engine.options, and the plan sizes that cache to fit."
    return text
