"""The names in old pickles that do not exist today."""

# The modules that are gone. In them, a public name gives today's object, and a private class a
# shell, unless it is in MOVED. No module of today may have one of these names.
_GONE = (
    # Data and its consumers
    "_moments _util.moments data._padded data._record io._torch spaces._akro",
    "performance._csv_output performance._games performance._log_to performance._tracker",
    # Policies
    "policies._adapter policies._batched",
    "torch._convert torch._heads torch._memory torch._validity",
    # Envs
    "envs._actions envs._arrays envs._jax_env envs._jax_tasks envs._list envs._protocol",
    "envs._self_reset envs._single envs._single_checks envs._unity envs._vector",
    "envs._vector_checks",
    # Live objects
    "_copying _processes.modules _processes.pickling _processes.tensors _util.copying",
    "_util.live_envs _util.live_envs.atari _util.live_envs.drawing _util.live_envs.lanes",
    "_util.live_envs.parts _util.live_envs.physics _util.pickling _util.streams",
    "_checkpoint.objects",
    # Sampling
    "_stepping _stepping.assembly _stepping.buffers _stepping.loop _stepping.overlap",
    "_stepping.recorder _stepping.recording _stepping.state _stepping.tensor_recorder",
    "envs._game sampler._ledger sampler._loop sampler._pickling sampler._tape sampler._tensors",
    "sampler._track sampler._transport sampler._turns",
    "sampler._batches sampler._env_updates sampler._lanes sampler._policy_holder",
    "sampler._policy_updates sampler._requests sampler._runner sampler._sampler sampler._workers",
    "sampler._central sampler._central.env_process sampler._central.group_env",
    "sampler._central.mailbox sampler._central.runner sampler._central.sampler",
    "sampler._central.workers sampler._multi_agent sampler._multi_agent.game",
    "sampler._multi_agent.records sampler._multi_agent.roster sampler._multi_agent.runner",
    "sampler._multi_agent.splitting sampler._multi_agent.team sampler._multi_agent.turns",
    "sampler._multi_agent.worker sampler._scheduling sampler._scheduling.dealing",
    "sampler._scheduling.hosted sampler._scheduling.journal sampler._scheduling.messages",
    "sampler._scheduling.slots sampler._scheduling.transport",
)
MODULES = frozenset(f"trajkit.{name}" for line in _GONE for name in line.split())

_MOVED = {
    # Data and its consumers
    "data._padded:PaddedBatch": "data._padded_batch:PaddedBatch",
    "data._record:_restore": "_stored.data:record",
    "io._torch:Minibatches": "io._minibatches:Minibatches",
    "performance._csv_output:Position": "performance._csv_log:LogPosition",
    "performance._log_to:_write_row": "_stored.row_writer:write_row",
    **{
        f"spaces._akro:{name}": f"spaces._akro_spaces:{name}"
        for name in ("Box", "Dict", "Discrete", "MultiBinary", "MultiDiscrete", "Tuple")
    },
    # Policies
    "torch._convert:TensorBatch": "torch._to_torch:TensorBatch",
    "torch._convert:tensors": "torch._to_torch:copy_as_tensors",
    "torch._heads:Categorical": "torch._distributions:Categorical",
    "torch._heads:Gaussian": "torch._distributions:Gaussian",
    # Envs
    "envs._actions:BoundActions": "envs._bounds:BoundActions",
    "envs._actions:BoundVectorActions": "envs._bounds:BoundVectorActions",
    "envs._actions:_BoundDuckActions": "envs._bounds:_BoundDuckActions",
    "envs._jax_env:JaxVectorEnv": "envs._jax.vector_env:JaxVectorEnv",
    "envs._unity:UnityGame": "envs._unity_game:UnityGame",
    # Live objects
    "_checkpoint.objects:from_script": "_live.kinds.scripts:from_script",
    "_copying:global_generator": "_live.kinds.generators:global_generator",
    "_util.copying:global_generator": "_live.kinds.generators:global_generator",
    "sampler._tensors:_tensor": "_live.kinds.tensors:restore_tensor",
    "_util.live_envs.atari:restore_emulator": "_live.kinds.atari:restore_emulator",
    "_util.live_envs.drawing:restore_surface": "_live.kinds.drawing:restore_surface",
    "_util.live_envs.drawing:restore_window": "_live.kinds.drawing:restore_window",
    "_util.live_envs.drawing:restore_font": "_live.kinds.drawing:restore_font",
    "_util.live_envs.lanes:restore_constructed": "_stored.live:constructed",
    "_util.live_envs.parts:restore_empty": "_live.kinds.envs:restore_empty",
    "_util.live_envs.parts:restore_attributes": "_live.kinds.envs:restore_attributes",
    "_util.live_envs.physics:restore_view": "_live.kinds.physics:restore_view",
    "_util.pickling:restore_script_class": "_live.kinds.scripts:restore_script_class",
    "_util.pickling:restore_class_state": "_live.kinds.scripts:restore_class_state",
    "_processes.modules:restore_scripted": "_live.kinds.modules:restore_scripted",
    "_processes.modules:restore_tensors": "_live.kinds.modules:restore_tensors",
    "_processes.modules:restore_parametrized": "_live.kinds.modules:restore_parametrized",
    "_processes.tensors:restore_tensor": "_live.kinds.tensors:restore_tensor",
    # Sampling
    "sampler._requests:finished_future": "_stored.samplers:finished_future",
    "sampler._sampler:_resume": "_stored.samplers:resume",
}
MOVED = {f"trajkit.{old}": f"trajkit.{new}" for old, new in _MOVED.items()}
