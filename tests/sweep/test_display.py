from rich.console import Console

from tinydiffusion.sweep.display import Display


def test_time_left_counts_the_cells_to_come():
    display = Display(Console(), cells=3)
    assert display.seconds_left(10, None) is None
    assert display.seconds_left(10, 30) == 30 + 2 * 40
