"""One process of a fit on several devices: ``python -m tests.worker FILE [PORT RANK [DIE_AT]]``."""

import os
import sys
import time

import jax
import pymc as pm

import pm_vae as pv
from tests import mixed
from tests.truth import LinearGaussian, fit

X = LinearGaussian(101).x
HEARTBEAT_SECONDS = 10


def model():
    with pm.Model() as model:
        z = pm.Normal("z", pm.Normal("centre"), 1, shape=(101, 2))
        pm.Normal("obs", pv.nets.MLP([8, 5], "tanh")(z), observed=X)
    return model


def run(**options):
    return fit(40, model=model(), batch_size=25, validation=0.2, **options)


def grouped():
    """One group is large enough to need a step of its own."""
    frame = mixed.visits([3] * 400 + [3000])
    return mixed.model(frame, 401, lambda: pm.Normal("beta", dims="effect"))


def run_grouped(**options):
    return fit(50, model=grouped(), group="idx", batch_size=9, **options)


def run_rotated(**options):
    """In float64, since turning a basis magnifies rounding."""
    return fit(
        40, model=model(), batch_size=25, obj_optimizer=pv.SOAP(), dtype="float64", **options
    )


def main(path, port=None, rank=0, die_at=0):
    if port:
        jax.distributed.initialize(
            f"127.0.0.1:{port}",
            num_processes=2,
            process_id=int(rank),
            cluster_detection_method="deactivate",
            coordinator_bind_address=f"127.0.0.1:{port}",
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )

    def die(approx, losses, i):
        if i == int(die_at):
            time.sleep(0.5)
            os._exit(9)

    run(devices="all", checkpoint=path, callbacks=[die], progressbar=True)
    run_grouped(devices="all", checkpoint=f"{path}_grouped")
    run_rotated(devices="all", checkpoint=f"{path}_rotated")


if __name__ == "__main__":
    main(*sys.argv[1:])
