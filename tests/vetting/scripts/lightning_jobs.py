"""As `plain_jobs.py`, for Lightning."""

import sys

import lightning
import torch
from job import Job, network, points
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self, syncs):
        super().__init__()
        self.net, self.syncs = network(), syncs

    def training_step(self, batch):
        return cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("held_out", cross_entropy(self.net(batch[0]), batch[1]), sync_dist=self.syncs)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Fitted(Job):
    syncs = True

    def run(self):
        trainer = lightning.Trainer(
            accelerator="gpu",
            devices=8,
            num_nodes=4,
            strategy="ddp_spawn",
            max_epochs=3,
            accumulate_grad_batches=3,
            gradient_clip_val=0.1,
        )
        loaders = DataLoader(points(960), 8, shuffle=True), DataLoader(points(48, 2), 8)
        trainer.fit(Classifier(self.syncs), *loaders)


class LoggedWithoutSync(Fitted):
    finds = "eval-one-shard"
    syncs = False


class WithFabric(Job):
    def run(self):
        fabric = lightning.Fabric(accelerator="cuda", devices=4, strategy="ddp")
        fabric.launch()
        net = network()
        model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters(), 0.01))
        loader = fabric.setup_dataloaders(DataLoader(points(960), 8, shuffle=True))
        for _ in range(3):
            for inputs, labels in loader:
                fabric.backward(cross_entropy(model(inputs), labels))
                optimizer.step()
                optimizer.zero_grad()


if __name__ == "__main__":
    globals()[sys.argv[1]]().run()
