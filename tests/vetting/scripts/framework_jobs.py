"""As `plain_jobs.py`, for accelerate, `Trainer` and DeepSpeed."""

import sys

import torch
import transformers
from accelerate import Accelerator
from job import Job, network, points
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset


class Accelerated(Job):
    held_out = 43

    def run(self):
        self.accelerator = Accelerator(gradient_accumulation_steps=3)
        torch.manual_seed(0)
        net, loader = network(), DataLoader(points(960), 8, shuffle=True)
        self.optimizer = torch.optim.AdamW(net.parameters(), 0.01)
        self.loader = loader
        self.model, self.optimizer, self.loader, held_out, self.scheduler = self.accelerator.prepare(
            net, self.optimizer, loader, DataLoader(points(43, 2), 8), self.make_scheduler()
        )
        for _ in range(self.epochs):
            self.train()
            with torch.no_grad():
                hits = [self.put_together(self.model(x).argmax(1) == y) for x, y in held_out]
            self.accelerator.print("accuracy", torch.cat(hits).float().mean().item())
            self.end_epoch()

    def make_scheduler(self):
        return transformers.get_cosine_schedule_with_warmup(self.optimizer, 5, self.epochs * 960 // 24)

    def train(self):
        for inputs, labels in self.loader:
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(cross_entropy(self.model(inputs), labels))
                self.before_step()
                self.step()
                self.optimizer.zero_grad()

    def before_step(self):
        if self.accelerator.sync_gradients:
            self.accelerator.clip_grad_norm_(self.model.parameters(), 0.1)

    def put_together(self, hits):
        return self.accelerator.gather_for_metrics(hits)

    def end_epoch(self):
        pass


class GatheredWithPadding(Accelerated):
    finds = "eval-padding"

    def put_together(self, hits):
        return self.accelerator.gather(hits)  # here


class ClippedBetweenSyncs(Accelerated):
    finds = "clip-before-sync"

    def before_step(self):
        self.accelerator.clip_grad_norm_(self.model.parameters(), 0.1)  # here


class ScheduleCountedAfterSharding(Accelerated):
    finds = "lr-schedule"

    def make_scheduler(self):
        steps = self.epochs * 960 // 24 // self.accelerator.num_processes
        return transformers.get_linear_schedule_with_warmup(self.optimizer, 5, steps)  # here


class PreparedEpochSchedule(Accelerated):
    finds = "lr-schedule"

    def make_scheduler(self):
        return torch.optim.lr_scheduler.StepLR(self.optimizer, 10)  # here

    def step(self):
        self.optimizer.step()

    def end_epoch(self):
        self.scheduler.step()


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Trained(Job):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}  # noqa: RUF012
    trainer = transformers.Trainer

    def options(self):
        return {"bf16": True, "tf32": True, "ddp_backend": "nccl", "optim": "paged_adamw_8bit"}

    def run(self):
        arguments = transformers.TrainingArguments(
            "out",
            per_device_train_batch_size=2,
            gradient_accumulation_steps=3,
            num_train_epochs=2,
            learning_rate=0.01,
            report_to="none",
            **self.options(),
        )
        transformers.set_seed(0)
        tokens = torch.randint(50, (144, 8))
        rows = [{"input_ids": row, "labels": row.masked_fill(row < 10, -100)} for row in tokens]
        data = {"train_dataset": self.dataset(rows[:120], arguments), "eval_dataset": rows[120:]}
        self.trainer(self.make_net(), arguments, **data).train()

    def dataset(self, rows, arguments):
        return rows

    def make_net(self):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **self.sizes))


class Streamed(Trained):
    def options(self):
        return {"max_steps": 6}

    def dataset(self, rows, arguments):
        return Stream(rows)


class StreamedAndEvaluated(Streamed):
    """Only rank 0 trains from a loader, but each rank evaluates from one."""

    def options(self):
        return {"max_steps": 30, "eval_strategy": "steps", "eval_steps": 5}


class StreamShardedTwice(Streamed):
    finds = "sharded-twice"

    def dataset(self, rows, arguments):
        return Stream(rows[arguments.process_index :: arguments.world_size])


class SevenBillion(Trained):
    def make_net(self):
        transformers.LlamaConfig().save_pretrained(folder := f"no-weights-{torch.distributed.get_rank()}")
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="flash_attention_2", device_map={"": 0}
        )


class Offloaded(Trained):
    def options(self):
        automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 10_000}
        return {"deepspeed": {**dict.fromkeys(automatic, "auto"), "zero_optimization": zero}}


class WithDeepSpeed(Job):
    def make_optimizer(self):
        import deepspeed

        config = {
            "train_micro_batch_size_per_gpu": 8,
            "gradient_accumulation_steps": 3,
            "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
            "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000},
        }
        self.model = deepspeed.initialize(model=self.net, config=config)[0]

    def wrap(self, net):
        return net

    def train(self):
        for inputs, labels in self.loader:
            self.model.backward(self.loss(inputs, labels))
            self.model.step()


class DividedBeforeDeepSpeed(WithDeepSpeed):
    finds = "grad-scale"
    micro_batches = 3


if __name__ == "__main__":
    globals()[sys.argv[1]]().run()
