import itertools

from amaranth.sim import Simulator

from systola_hw.vector.multiplier import Multiplier

FACTORS = [-256, -255, -171, -128, -86, -2, -1, 0, 1, 2, 85, 127, 128, 170, 255]


def test_it_multiplies_signed_operands():
    multiplier, pairs, products = Multiplier(), list(itertools.product(FACTORS, repeat=2)), []

    async def bench(context):
        for a, b in pairs:
            context.set(multiplier.a, a)
            context.set(multiplier.b, b)
            await context.tick().repeat(Multiplier.LATENCY)
            products.append(context.get(multiplier.product))

    simulator = Simulator(multiplier)
    simulator.add_clock(1e-8)
    simulator.add_testbench(bench)
    simulator.run()
    assert products == [a * b for a, b in pairs]
