"""The same work as a Flower App, for the runtime that Flower recommends."""

from pathlib import Path

from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvgM

from edgefl.bench.flower.apps.orders import LocalSteps, read_orders
from edgefl_models.package import ModelPackage
from edgefl_models.weights import Weights

server = ServerApp()
client = ClientApp()


def _record(weights: Weights) -> ArrayRecord:
    return ArrayRecord({name: Array(tensor) for name, tensor in weights.items()})


def _weights(record: ArrayRecord) -> Weights:
    return {name: array.numpy() for name, array in record.items()}


@server.main()
def serve(grid: Grid, context: Context) -> None:
    orders = read_orders(context.run_config["orders"])
    strategy = FedAvgM(
        min_train_nodes=len(orders.clients),
        min_available_nodes=len(orders.clients),
        fraction_evaluate=0.0,
        server_momentum=orders.variant.momentum,
    )

    def save(number: int, record: ArrayRecord) -> None:
        if number:
            velocity = dict(zip(record, strategy.momentum_vector, strict=True))
            orders.save(number, _weights(record), velocity)

    first = _record(ModelPackage(Path(orders.package)).initial_weights(orders.job.seed))
    strategy.start(grid, first, num_rounds=orders.job.rounds, evaluate_fn=save)


@client.train()
def train(message: Message, context: Context) -> Message:
    orders = read_orders(context.run_config["orders"])
    own, content = orders.clients[context.node_config["index"]], message.content
    number, weights = content["config"]["server-round"], _weights(content["arrays"])
    trained = LocalSteps(orders, [own]).train(own.name, number, weights)
    reply = {"arrays": _record(trained), "metrics": MetricRecord({"num-examples": own.rows})}
    return Message(RecordDict(reply), reply_to=message)
