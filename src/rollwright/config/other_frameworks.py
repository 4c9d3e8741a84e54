"""Answer a setting that belongs to TRL, verl, slime or XTuner with our key for it, or say that there is none."""

_OURS = {
    "steps": "max_steps total_training_steps num_rollout",
    "epochs": "num_train_epochs total_epochs num_epoch",
    "out": "output_dir default_local_dir",
    "model.name": "model_name_or_path model_path hf_checkpoint",
    "model.dtype": "bf16 fp16 torch_dtype",
    "model.quantize": "load_in_4bit bnb_4bit_quant_type quantization_config",
    "model.device": "use_cpu",
    "model.routing_replay": "use_rollout_routing_replay enable_return_routed_experts",
    "lora.rank": "r lora_r lora_rank peft_config use_peft",
    "lora.alpha": "lora_alpha",
    "lora.targets": "target_modules lora_target_modules",
    "data.path": "train_dataset dataset_name train_files prompt_data anno_path",
    "data.prompt_key": "input_key",
    "data.shuffle": "shuffle_dataset",
    "data.max_prompt_tokens": "max_prompt_length rollout_max_prompt_len",
    "reward.name": "reward_funcs custom_reward_function rm_type custom_rm_path reward_handler",
    "reward.parts": "reward_weights weights weight",
    "reward.options": "reward_kwargs",
    "rollout.prompts_per_step": "generation_batch_size train_batch_size rollout_batch_size gradient_accumulation_steps",
    "rollout.samples_per_prompt": "num_generations n n_samples_per_prompt prompt_repeat_k",
    "rollout.max_new_tokens": "max_completion_length max_tokens max_response_length rollout_max_response_len",
    "rollout.filter": "filter_groups dynamic_sampling_filter_path is_valid_sample_fn",
    "rollout.oversample": "over_sampling_batch_size over_sample_threshold",
    "rollout.partial": "partial_rollout enable_partial_rollout",
    "rollout.sync_interval": "update_weights_interval",
    "agent.environment": "environment_factory",
    "agent.name": "rollout_func custom_generate_function_path",
    "agent.max_turns": "max_tool_calling_iterations",
    "algorithm.preset": "loss_type",
    "algorithm.advantage": "scale_rewards adv_estimator advantage_estimator",
    "algorithm.loss": "importance_sampling_level loss_mode",
    "algorithm.normalize": "loss_agg_mode calculate_per_token_loss",
    "algorithm.mask_truncated": "mask_truncated_completions",
    "algorithm.clip_low": "epsilon clip_ratio_low eps_clip",
    "algorithm.clip_high": "epsilon_high clip_ratio_high eps_clip_high",
    "algorithm.dual_clip": "delta clip_ratio_c eps_clip_c",
    "algorithm.kl_coef": "beta kl_loss_coef",
    "algorithm.kl_estimator": "use_bias_correction_kl",
    "algorithm.entropy_coef": "entropy_coeff",
    "algorithm.teacher_coef": "opd_kl_coef",
    "correction.level": "vllm_importance_sampling_correction vllm_importance_sampling_mode use_tis rollout_correction",
    "correction.truncate_high": "vllm_importance_sampling_cap vllm_importance_sampling_clip_max rollout_is_threshold",
    "correction.truncate_low": "vllm_importance_sampling_clip_min",
    "optim.lr": "learning_rate",
    "optim.schedule": "lr_scheduler_type",
    "optim.warmup_steps": "warmup_ratio",
    "optim.betas": "adam_beta1 adam_beta2",
    "optim.eps": "adam_epsilon",
    "optim.updates_per_step": "steps_per_generation num_steps_per_rollout ppo_mini_batch_size optimizer_steps",
    "optim.passes_per_step": "num_iterations ppo_epochs num_ppo_epochs",
    "eval.patience": "early_stopping_patience",
    "eval.keep_best": "load_best_model_at_end",
    "eval.data": "eval_dataset val_files",
    "eval.every": "eval_steps eval_strategy test_freq eval_interval evaluate_step",
    "eval.samples": "num_generations_eval",
    "checkpoint.every": "save_steps save_strategy save_freq save_interval",
    "checkpoint.keep": "save_total_limit",
    "engine.kind": "use_vllm",
    "engine.urls": "vllm_server_base_url vllm_server_host vllm_server_port",
    "engine.options": "vllm_gpu_memory_utilization vllm_max_model_length",
    "engine.tp": "vllm_tensor_parallel_size",
    "engine.start_timeout": "vllm_server_timeout",
    "cluster.colocate": "vllm_mode",
    "learner.micro_batch_tokens": (
        "per_device_train_batch_size ppo_max_token_len_per_gpu max_tokens_per_gpu pack_max_length"
    ),
    "learner.recompute": "gradient_checkpointing",
    "log.rollouts_every": "log_completions",
    "log.wandb or log.tensorboard": "report_to",
}
_NONE = """
    model_init_kwargs trust_remote_code router_aux_loss_coef disable_dropout cast_lm_head_to_fp32 remove_unused_columns
    ds3_gather_for_generation pad_to_multiple_of generation_kwargs repetition_penalty cache_implementation
    vllm_model_impl vllm_enable_sleep_mode vllm_structured_outputs_regex vllm_group_port
    sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg
    multi_objective_aggregation sync_ref_model ref_model_mixup_alpha ref_model_sync_steps
    top_entropy_quantile use_adaptive_entropy entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target
    off_policy_mask_threshold log_multimodal num_completions_to_print log_unique_prompts
    log_completions_hub_repo use_transformers_continuous_batching transformers_continuous_batching_config
    use_transformers_paged use_liger_kernel logging_steps logging_strategy logging_dir lora_dropout push_to_hub
    per_device_eval_batch_size resume_from_checkpoint run_name processing_class
"""
_BY_THEIR_NAME = {name: ours for ours, names in _OURS.items() for name in names.split()}


def explain_foreign(name: str) -> str | None:
    """Return a sentence for an error, or None if `name`, which has no section, is not known from elsewhere."""
    if name in _BY_THEIR_NAME:
        return f" Did you mean {_BY_THEIR_NAME[name]}?"
    return " It is a setting of TRL, and Rollwright has none for it." if name in _NONE.split() else None
