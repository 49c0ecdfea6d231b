"""Keeps shared ranks supplied with the tests that come next, so that they need not wait for each report."""

import itertools
from collections import deque
from dataclasses import replace

from distrepro._pytest.messages import RunTest
from distrepro._pytest.supervisor_side.jobs import Job, Jobs
from distrepro.ranks.supervisor.convoy import Convoy, have_gone_on
from distrepro.ranks.supervisor.transcript import Transcript
from distrepro.ranks.supervisor.world import World
from distrepro.ranks.worker import garbage, gate

_MOST_AHEAD = 400  # more than the ranks get through while the supervisor lets them be


class Lookahead:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._numbers = itertools.count(1)
        self._sent: deque[Job] = deque()  # the first is the one being judged, or next to be
        self._wanted = 0  # it grows while the ranks go on, since all that was sent is lost when they stop
        self.convoy: Convoy | None = None

    @property
    def begun(self) -> Job | None:
        """The job that the ranks have gone on to by themselves."""
        return self._sent[0] if self._sent else None

    def begin(self, job: Job, world: World) -> World:
        """Sends the job, and any that follow it at once. The result is the world to supervise."""
        if not self._jobs.follows_at_once(job):
            world.send(job.task)
            return world
        self.convoy = Convoy(world, self._jobs.base_folder)
        garbage.collect_rarely()
        self._wanted = 0
        self.convoy.send(self._enter(job))
        self._top_up()
        return self.convoy

    def goes_on(self, transcript: Transcript | None) -> bool:
        """After each job. The transcript is None where the ranks are not to be kept."""
        if not self.convoy:
            return False
        number = self._sent.popleft().task.number
        if transcript and self._sent and have_gone_on(transcript):
            self._top_up()
            self.convoy.advance()
            return True
        self.convoy.halt(number)
        self.convoy = None
        self._sent.clear()
        garbage.collect_as_usual()
        return False

    def stop_soon(self) -> None:
        assert self.convoy
        gate.shut(self.convoy.gate)

    def _top_up(self) -> None:
        assert self.convoy
        self._wanted = min(self._wanted + 4, _MOST_AHEAD)
        if len(self._sent) <= 0.9 * self._wanted:
            tasks = []
            while len(self._sent) < self._wanted and self._sent[-1].task.gate:
                tasks.append(self._enter(self._jobs.following(self._sent[-1])))
            if tasks:
                self.convoy.send(*tasks)

    def _enter(self, job: Job) -> RunTest:
        assert self.convoy
        folder = self.convoy.gate if self._jobs.follows_at_once(job) else ""
        task = replace(job.task, gate=folder, number=next(self._numbers), is_ahead=bool(self._sent))
        self._sent.append(replace(job, task=task))
        return task
