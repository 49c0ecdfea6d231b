import subprocess
import sys

# In a new process, where nothing has been called yet. A first call, such as sysconfig's, shows as an import.
BUILD_IN_THREADS = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor

from distrepro.environments.builder import Environments, Recipe
from distrepro.environments.targets import Target

def watch(event, arguments):
    if event == "import" and threading.current_thread() is not threading.main_thread():
        print(arguments[0])

environments = Environments()
sys.addaudithook(watch)
with ThreadPoolExecutor(3) as pool:
    list(pool.map(lambda minor: environments.build(Target("toy", f"1.{minor}"), Recipe()), range(3)))
"""


def test_builder_threads_load_nothing_for_the_first_time(sandbox, serve, monkeypatch):
    server = serve()
    monkeypatch.setenv("PIP_INDEX_URL", f"{server.url}/index")
    for minor in range(3):
        sandbox.index.publish("toy", f"1.{minor}", requires=["numpy; sys_platform != 'none'"])
    assert subprocess.check_output([sys.executable, "-c", BUILD_IN_THREADS], text=True) == ""
