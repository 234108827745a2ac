"""The requant lane alone, against the definitions of the rounding rules."""

import numpy as np
import pytest
from amaranth.sim import Simulator

from systola.compiler.constants import lane_scales
from systola.quant.rounding import Rounding, requantize
from systola_hw.vector.requant import RequantLane

CASES = 900


def near_steps(rng, value_bits, result_bits):
    """Values beside the steps from one result to the next, under scales that put many of them on ties."""
    scales = np.concatenate(
        [
            2.0 ** rng.uniform(result_bits - value_bits - 3, result_bits + 1, CASES // 3),
            2.0 ** rng.integers(result_bits - value_bits, 2, CASES // 3)
            * rng.choice([1, 1.5, 1.25], CASES // 3),
            2.0 ** rng.integers(-24, 1, CASES // 3) / rng.integers(2, 200, CASES // 3),
        ]
    )
    steps = (np.floor(2 ** rng.uniform(0, result_bits, CASES)) - 0.5) * rng.choice([-1, 1], CASES)
    # Double rounding moves a step by half of the last bit that its first rounding keeps.
    shifts = rng.choice([0, 0, 0, 0.5, -0.5], CASES) / np.frexp(scales)[0]
    values = np.rint(steps / scales + shifts) + rng.choice([-1, 0, 0, 0, 1], CASES)
    limit = 2 ** (value_bits - 1)
    values[::60], values[1::60], values[2::60], values[3::60] = -limit, limit - 1, 0, -1
    return values.clip(-limit, limit - 1).astype(np.int64), scales


def through_the_lane(values, scales, rounding, value_bits, result_bits):
    lane, results, bound = RequantLane(value_bits, result_bits), [], 2**result_bits - 1
    constants, rule = lane_scales(scales, rounding)

    async def bench(context):
        context.set(lane.rounding, rule)
        context.set(lane.clamp, {"low": -bound, "high": bound})
        await context.tick()
        for value, scale in zip(values.tolist(), constants, strict=True):
            context.set(lane.value, value)
            context.set(lane.scale.as_value(), scale.pack())
            await context.tick()
            results.append(context.get(lane.result))
        for _ in range(RequantLane.LATENCY - 1):
            await context.tick()
            results.append(context.get(lane.result))

    simulator = Simulator(lane)
    simulator.add_clock(1e-8)
    simulator.add_testbench(bench)
    simulator.run()
    return np.array(results[RequantLane.LATENCY - 1 :])


@pytest.mark.parametrize("rounding", Rounding)
@pytest.mark.parametrize("widths", [(32, 8), (48, 16)])
def test_the_lane_follows_each_rule_at_ties_and_extremes(rounding, widths):
    values, scales = near_steps(np.random.default_rng(5), *widths)
    bound = 2 ** widths[1] - 1
    expected = requantize(values, scales, rounding).clip(-bound, bound)
    np.testing.assert_array_equal(through_the_lane(values, scales, rounding, *widths), expected)


@pytest.mark.parametrize("widths", [(32, 8), (48, 16)])
def test_those_values_tell_all_rules_apart(widths):
    values, scales = near_steps(np.random.default_rng(5), *widths)
    bound = 2 ** widths[1] - 1
    assert len({requantize(values, scales, rule).clip(-bound, bound).tobytes() for rule in Rounding}) == len(
        Rounding
    )


def test_float64_rounds_a_product_just_under_a_tie_up_to_it():
    # 1/6 is rounded down in float64, and three times it is 0.5 again only once the product is rounded.
    values, scales = np.array([3, -3, 9, 49]), np.array([1 / 6, 1 / 6, 1 / 6, 1 / 98])
    assert through_the_lane(values, scales, Rounding.FLOAT64, 32, 8).tolist() == [1, -1, 2, 0]
