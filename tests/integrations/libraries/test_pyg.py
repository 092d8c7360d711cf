import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv

from support.compare import seed_everything
from support.datasets import Computed
from support.proof import carried_by_our_pool


def graph(index):
    nodes = 100 + index
    return Data(torch.rand(nodes, 64), torch.randint(nodes, (2, 3000)), y=torch.rand(nodes, 1))


def train():
    seed_everything(0)
    model, losses = GCNConv(64, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(Computed(16, graph), batch_size=4, shuffle=True, num_workers=2)
    for batch in [*loader, *loader]:
        loss = torch.nn.functional.mse_loss(model(batch.x, batch.edge_index), batch.y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append((loss.item(), batch[3].num_nodes))
    return losses


def test_pygs_own_loader_under_install(installed):
    stock = train()
    installed()
    with carried_by_our_pool():
        assert train() == stock
