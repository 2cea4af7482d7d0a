; The thread pool.
;
; A loop's iterations are split into one contiguous share per thread, so a thread gets the same
; data on every call. Each thread takes shrinking chunks from its own share, and then from the
; others'. The calling thread is one of them, and waits only for workers that have joined: one that
; is asleep or descheduled delays nothing. The pool runs one loop at a time; a caller that finds it
; busy runs its loop alone.

; The task, its closure, the number of threads, the smallest chunk, and a flag for failure.
%Job = type { ptr, ptr, i64, i64, i32 }
; The next iteration and the end, alone in a pair of cache lines.
%Share = type { i64, i64, [14 x i64] }

@job = internal global %Job zeroinitializer, align 128
@shares = internal global [1024 x %Share] zeroinitializer, align 128

; The low 32 bits count the workers inside the job. The high 32 count openings and closings, so
; they are odd while a job is open. The job changes only while the gate is closed.
@gate = internal global i64 0, align 128

@busy = internal global i32 0, align 128
@wanted = internal global i64 1 ; threads, the caller included
@started = internal global i64 1
@sleepers = internal global i32 0, align 128
@mutex = internal global [128 x i8] zeroinitializer, align 16
@wakeup = internal global [128 x i8] zeroinitializer, align 16

declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()
declare i32 @usleep(i32)

; Call it before the first loop, and in the child after a fork.
define void @tensorir_reset_pool() nounwind {
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @wakeup, ptr null)
  store i64 0, ptr @gate
  store i32 0, ptr @busy
  store i32 0, ptr @sleepers
  store i64 1, ptr @started
  ret void
}

define void @tensorir_set_threads(i64 %count) nounwind {
  store atomic i64 %count, ptr @wanted monotonic, align 8
  ret void
}

; Runs task(closure, begin, end) over [0, extent). Returns 1 if any of those calls does.
define i32 @tensorir_parallel(ptr %task, ptr %closure, i64 %extent) nounwind {
entry:
  %wanted = load atomic i64, ptr @wanted monotonic, align 8
  %useful = call i64 @llvm.smin(i64 %wanted, i64 %extent)
  %several = icmp sgt i64 %useful, 1
  br i1 %several, label %claim, label %alone
claim:
  %was = atomicrmw xchg ptr @busy, i32 1 acquire
  %free = icmp eq i32 %was, 0
  br i1 %free, label %describe, label %alone
alone:
  %own.status = call i32 %task(ptr %closure, i64 0, i64 %extent)
  ret i32 %own.status

describe:
  %started = call i64 @start_threads(i64 %useful)
  %threads = call i64 @llvm.smin(i64 %useful, i64 %started)
  %each = udiv i64 %extent, %threads
  %extra = urem i64 %extent, %threads
  %fraction = lshr i64 %each, 6
  %smallest = call i64 @llvm.smax(i64 %fraction, i64 1)
  store ptr %task, ptr @job
  store ptr %closure, ptr getelementptr (%Job, ptr @job, i64 0, i32 1)
  store i64 %threads, ptr getelementptr (%Job, ptr @job, i64 0, i32 2)
  store i64 %smallest, ptr getelementptr (%Job, ptr @job, i64 0, i32 3)
  store i32 0, ptr getelementptr (%Job, ptr @job, i64 0, i32 4)
  br label %deal
deal:
  %id = phi i64 [ 0, %describe ], [ %next.id, %deal ]
  %begin = phi i64 [ 0, %describe ], [ %end, %deal ]
  %gets.extra = icmp ult i64 %id, %extra
  %one.more = zext i1 %gets.extra to i64
  %length = add i64 %each, %one.more
  %end = add i64 %begin, %length
  %next.at = getelementptr %Share, ptr @shares, i64 %id
  %end.at = getelementptr %Share, ptr %next.at, i64 0, i32 1
  store i64 %begin, ptr %next.at
  store i64 %end, ptr %end.at
  %next.id = add i64 %id, 1
  %dealt = icmp eq i64 %next.id, %threads
  br i1 %dealt, label %open, label %deal

open:
  atomicrmw add ptr @gate, i64 4294967296 seq_cst
  %sleepers = load atomic i32, ptr @sleepers seq_cst, align 4
  %all.awake = icmp eq i32 %sleepers, 0
  br i1 %all.awake, label %help, label %wake
wake:
  call i32 @pthread_mutex_lock(ptr @mutex)
  call i32 @pthread_mutex_unlock(ptr @mutex)
  call i32 @pthread_cond_broadcast(ptr @wakeup)
  br label %help
help:
  call void @work(i64 0)
  atomicrmw add ptr @gate, i64 4294967296 seq_cst
  br label %drain
drain:
  %rounds = phi i64 [ 0, %help ], [ %more.rounds, %wait ], [ %more.rounds, %nap ]
  %gate = load atomic i64, ptr @gate acquire, align 8
  %inside = trunc i64 %gate to i32
  %empty = icmp eq i32 %inside, 0
  br i1 %empty, label %done, label %wait
wait:
  %more.rounds = add i64 %rounds, 1
  call void @idle(i64 %rounds)
  %long = icmp ugt i64 %rounds, 8192
  br i1 %long, label %nap, label %drain
nap:
  call i32 @usleep(i32 50)
  br label %drain
done:
  %status = load i32, ptr getelementptr (%Job, ptr @job, i64 0, i32 4)
  store atomic i32 0, ptr @busy release, align 4
  ret i32 %status
}

; How many threads there are, after trying to have `count`.
define internal i64 @start_threads(i64 %count) nounwind {
entry:
  %attributes = alloca [128 x i8], align 16
  %thread = alloca i64
  br label %loop
loop:
  %started = load i64, ptr @started
  %enough = icmp uge i64 %started, %count
  br i1 %enough, label %done, label %create
create:
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 8388608)
  %id = inttoptr i64 %started to ptr
  %error = call i32 @pthread_create(ptr %thread, ptr %attributes, ptr @worker, ptr %id)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %created = icmp eq i32 %error, 0
  br i1 %created, label %count.it, label %done
count.it:
  %one.more = add i64 %started, 1
  store i64 %one.more, ptr @started
  br label %loop
done:
  ret i64 %started
}

; One round of waiting: it spins at first, and later yields the core.
define internal void @idle(i64 %rounds) nounwind {
  %early = icmp ult i64 %rounds, 512
  br i1 %early, label %spin, label %yield
spin:
  call void @pause()
  ret void
yield:
  call i32 @sched_yield()
  ret void
}

define internal ptr @worker(ptr %argument) nounwind {
entry:
  %id = ptrtoint ptr %argument to i64
  br label %watch
watch:
  ; `seen` is the last state of the gate that has nothing more for this worker.
  %seen = phi i64 [ 0, %entry ], [ %seen, %spin ], [ %seen, %woken ], [ %state, %changed ], [ %entered.state, %leave ]
  %rounds = phi i64 [ 0, %entry ], [ %more.rounds, %spin ], [ 0, %woken ], [ 0, %changed ], [ 0, %leave ]
  %gate = load atomic i64, ptr @gate monotonic, align 8
  %state = lshr i64 %gate, 32
  %same = icmp eq i64 %state, %seen
  br i1 %same, label %spin, label %changed
changed:
  %looks.open = trunc i64 %state to i1
  br i1 %looks.open, label %enter, label %watch
enter:
  %entered = atomicrmw add ptr @gate, i64 1 acquire
  %entered.state = lshr i64 %entered, 32
  %is.open = trunc i64 %entered.state to i1
  br i1 %is.open, label %join, label %leave
join:
  call void @work(i64 %id)
  br label %leave
leave:
  atomicrmw sub ptr @gate, i64 1 release
  br label %watch

spin:
  call void @idle(i64 %rounds)
  %more.rounds = add i64 %rounds, 1
  %patient = icmp ult i64 %rounds, 1024
  br i1 %patient, label %watch, label %sleep
sleep:
  ; A caller opens the gate and then counts the sleepers, so one of the two sees the other.
  call i32 @pthread_mutex_lock(ptr @mutex)
  atomicrmw add ptr @sleepers, i32 1 seq_cst
  %last.gate = load atomic i64, ptr @gate seq_cst, align 8
  %last.state = lshr i64 %last.gate, 32
  %still.same = icmp eq i64 %last.state, %seen
  br i1 %still.same, label %block, label %woken
block:
  call i32 @pthread_cond_wait(ptr @wakeup, ptr @mutex)
  br label %woken
woken:
  atomicrmw sub ptr @sleepers, i32 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr @mutex)
  br label %watch
}

; Runs chunks of the open job until none is left or one has failed.
define internal void @work(i64 %id) nounwind {
entry:
  %task = load ptr, ptr @job
  %closure = load ptr, ptr getelementptr (%Job, ptr @job, i64 0, i32 1)
  %threads = load i64, ptr getelementptr (%Job, ptr @job, i64 0, i32 2)
  %smallest = load i64, ptr getelementptr (%Job, ptr @job, i64 0, i32 3)
  %needed = icmp ult i64 %id, %threads
  br i1 %needed, label %share, label %done
share:
  %owner = phi i64 [ %id, %entry ], [ %next.owner, %move.on ]
  %next.at = getelementptr %Share, ptr @shares, i64 %owner
  %end.at = getelementptr %Share, ptr %next.at, i64 0, i32 1
  %end = load i64, ptr %end.at
  br label %look
look:
  %begin = load atomic i64, ptr %next.at monotonic, align 8
  %left = sub i64 %end, %begin
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %take, label %move.on
take:
  %quarter = lshr i64 %left, 2
  %size = call i64 @llvm.smax(i64 %quarter, i64 %smallest)
  %length = call i64 @llvm.smin(i64 %size, i64 %left)
  %stop = add i64 %begin, %length
  %attempt = cmpxchg ptr %next.at, i64 %begin, i64 %stop monotonic monotonic
  %taken = extractvalue { i64, i1 } %attempt, 1
  br i1 %taken, label %run, label %look
run:
  %status = call i32 %task(ptr %closure, i64 %begin, i64 %stop)
  %elsewhere = load atomic i32, ptr getelementptr (%Job, ptr @job, i64 0, i32 4) monotonic, align 4
  %either = or i32 %status, %elsewhere
  %fine = icmp eq i32 %either, 0
  br i1 %fine, label %look, label %fail
move.on:
  %following = add i64 %owner, 1
  %wraps = icmp eq i64 %following, %threads
  %next.owner = select i1 %wraps, i64 0, i64 %following
  %round = icmp eq i64 %next.owner, %id
  br i1 %round, label %done, label %share
fail:
  store atomic i32 1, ptr getelementptr (%Job, ptr @job, i64 0, i32 4) monotonic, align 4
  br label %done
done:
  ret void
}
