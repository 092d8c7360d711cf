from hypothesis import given
from hypothesis import strategies as st

from shmloader._loader.schedule import Schedule
from shmloader._transport import BATCH, Answer, Task


@given(st.integers(1, 5), st.integers(1, 3), st.booleans(), st.booleans(), st.randoms())
def test_each_task_is_delivered_once_whatever_the_timing(workers, depth, in_order, balanced, rng):
    schedule = Schedule(workers, workers * depth, in_order, balanced)
    ids, delivered = iter(range(30)), []

    def pull():
        if (task_id := next(ids, None)) is not None:
            schedule.add(Task(task_id, task_id, schedule.choose_worker()))

    for _ in range(workers * depth):
        pull()
    while schedule.undelivered:
        for task, idle in schedule.movable() if balanced else ():
            assert not schedule.unanswered[idle]
            schedule.move(task, idle)
        if busy := [tasks for tasks in schedule.unanswered if tasks]:
            schedule.answer(
                Answer(BATCH, next(iter(rng.choice(busy))), None, rng.choice([0.001, 0.1]))
            )
        if task := schedule.pop_ready():
            delivered.append(task)
            pull()

    order = [task.id for task in delivered]
    assert (order if in_order else sorted(order)) == list(range(30))
    if in_order and not balanced:
        assert [task.worker for task in delivered] == [n % workers for n in range(30)]
