"""One rank of a program that uses a framework or an engine as its own users would, on gloo.

    python -m tests.torch.engines.programs NAME FOLDER

It writes to FOLDER what the program returned, and which backend really served each CPU group.
"""

import functools
import json
import os
import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from ..fake_nccl import stand_in_for_nccl
from .stubs import stub

RANK = int(os.environ["RANK"])
REQUESTS = [{"id": f"request-{n}", "tokens": list(range(n * 1000))} for n in range(3)]


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).tolist()


def accelerate_script(name, folder):
    sys.argv[1:] = []
    runpy.run_module(f"accelerate.test_utils.scripts.{name}", run_name="__main__")


def small_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 64}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes))


def transformers_trainer(folder):
    from transformers import Trainer, TrainingArguments

    model = small_llama()
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (24, 8))]
    arguments = TrainingArguments(
        folder / "run",
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=4,
        per_device_train_batch_size=3,
        learning_rate=0.01,
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:7])
    return [trainer.train().training_loss, trainer.evaluate()["eval_loss"], weights(model)]


def transformers_tensor_parallel(folder):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    whole, prompt = small_llama(), torch.tensor([[3, 1, 4, 1, 5]])
    whole.save_pretrained(folder / str(RANK))
    model = AutoModelForCausalLM.from_pretrained(
        folder / str(RANK), distributed_config=DistributedConfig(tp_size=2)
    )
    tokens = model.generate(prompt, max_new_tokens=12, do_sample=False).tolist()
    assert tokens == whole.generate(prompt, max_new_tokens=12, do_sample=False).tolist()
    return [tokens, model(prompt).logits.tolist()]


def lightning_ddp(folder):
    import lightning
    from lightning.fabric.utilities.distributed import _InfiniteBarrier

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(5, 2)

        def training_step(self, batch):
            loss = self.layer(batch).square().mean()
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    lightning.seed_everything(0)
    model, data = Model(), torch.utils.data.DataLoader(torch.randn(32, 5), batch_size=4)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        default_root_dir=folder,
    )
    trainer.fit(model, data)
    with _InfiniteBarrier():
        mean_of_ints = trainer.strategy.reduce(torch.tensor(4 * RANK + 1), reduce_op="avg")
    return [weights(model), trainer.callback_metrics["loss"].item(), mean_of_ints.item()]


def tokenspeed(folder):
    stub("tokenspeed_kernel", "tokenspeed_triton")
    from tokenspeed.runtime.distributed.mapping import Mapping
    from tokenspeed.runtime.distributed.process_group_manager import process_group_manager
    from tokenspeed.runtime.utils.common import PipelinedPyobjBroadcaster, broadcast_pyobj

    # Its world is NCCL's and is bound to a device.
    mapping = Mapping(RANK, 2)
    with stand_in_for_nccl():
        process_group_manager.init_distributed(
            mapping, backend="cuda:fake", timeout=60, device_id=torch.device("cuda:0")
        )
    process_group_manager.init_process_group(mapping.world_group)
    group = process_group_manager.get_process_group("gloo", mapping.world_group)
    results = [broadcast_pyobj([] if RANK else REQUESTS, RANK, group)]
    pipeline = PipelinedPyobjBroadcaster(RANK, group)
    for requests in ([], REQUESTS, [], REQUESTS[:1]):
        pipeline.start(None if RANK else requests)
        results.append(pipeline.finish())
    assert results == [REQUESTS, [], REQUESTS, [], REQUESTS[:1]]
    dist.all_reduce(load := torch.tensor(RANK + 1), dist.ReduceOp.MAX, group)
    return [*results, load.item()]


def use_coordinator(group):
    """SGLang's `GroupCoordinator` descends from vLLM's, and they share these calls."""
    requests = group.broadcast_object(None if RANK else REQUESTS)
    assert requests == REQUESTS
    batch = group.broadcast_tensor_dict(None if RANK else {"step": 7, "ids": torch.arange(5)})
    if RANK:
        group.send_object({"done": True}, 0)
    reply = None if RANK else group.recv_object(1)
    group.barrier()
    return [requests, batch["step"], batch["ids"].tolist(), reply]


def sglang(folder):
    stub("meteorjson", "sentencepiece", "torchvision", "triton", "tvm_ffi")
    from sglang.srt.distributed import parallel_state
    from sglang.srt.utils.process_group import broadcast_pyobj

    parallel_state.init_distributed_environment(2, RANK, backend="gloo", timeout=60)
    group = parallel_state.init_model_parallel_group(
        [[0, 1]],
        RANK,
        "gloo",
        use_pynccl=False,
        use_custom_allreduce=False,
        use_message_queue_broadcaster=True,
        group_name="tp",
    )
    results = [use_coordinator(parallel_state.get_world_group()), use_coordinator(group)]
    results.append(group.all_gather_object(RANK))
    results.append(broadcast_pyobj([] if RANK else REQUESTS, RANK, group.cpu_group))
    dist.monitored_barrier(group.cpu_group, wait_all_ranks=True)
    return results


def vllm(folder):
    from datetime import timedelta

    from vllm.distributed import parallel_state
    from vllm.distributed.utils import set_gloo_backend_timeout

    parallel_state.init_distributed_environment(2, RANK, backend="gloo")
    group = parallel_state.init_model_parallel_group(
        [[0, 1]],
        RANK,
        "gloo",
        use_message_queue_broadcaster=True,
        use_device_communicator=False,
        group_name="tp",
    )
    set_gloo_backend_timeout(group.cpu_group, timedelta(minutes=1))
    results = [use_coordinator(parallel_state.get_world_group()), use_coordinator(group)]
    return [*results, parallel_state.in_the_same_node_as(group.cpu_group)]


def exit_without_finalising():
    """A worker thread of gloo's that frees a tensor while Python finalises aborts the process.

    Those threads outlive `destroy_process_group`, because the engines keep their groups.
    """
    # A rank that left first could break the other's last call, and a barrier would be one too.
    store = dist.distributed_c10d._get_default_store()
    store.set(f"finished/{RANK}", "")
    store.wait(["finished/0", "finished/1"])
    os._exit(0)


def main(name, folder):
    backends, register = [], dist.distributed_c10d._register_process_group

    def note_and_register(group_name, group):
        if torch.device("cpu") in group._device_types:
            backends.append(group.name())
        register(group_name, group)

    dist.distributed_c10d._register_process_group = note_and_register
    is_script = name.startswith("test_")
    result = (functools.partial(accelerate_script, name) if is_script else globals()[name])(folder)
    (folder / f"{RANK}.json").write_text(json.dumps({"result": result, "backends": backends}))
    if "gloo" in backends:
        exit_without_finalising()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
