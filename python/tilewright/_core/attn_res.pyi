from tilewright._core import Launcher

mix: Launcher
mix_backward: Launcher
merge: Launcher
merge_backward: Launcher
