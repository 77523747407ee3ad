"""The TCP van's choice of congestion control."""

import os
import socket

import numpy as np
import psutil
import pytest
from jobs import run

import byteps_like.numpy as bps


def congestion_controls():
    bps.init()
    bps.push_pull(np.ones(1 << 16, np.float32), name="ones")
    names = []
    for each in psutil.Process().net_connections("tcp"):
        if each.raddr and each.raddr.port != int(os.environ["DMLC_PS_ROOT_PORT"]):
            with socket.socket(fileno=os.dup(each.fd)) as link:
                name = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
            names.append(name.rstrip(b"\0").decode())
    bps.barrier()
    return names


@pytest.mark.parametrize(("of_the_route", "used"), [("bbr", "cubic"), ("reno", "reno")])
def test_both_ends_avoid_bbr_and_keep_any_other_choice(netlab, of_the_route, used):
    lab = netlab(2)
    lab.use_congestion_control(of_the_route)
    assert [set(names) for names in run(congestion_controls, ranks=[1, 1], lab=lab)] == [{used}] * 2
