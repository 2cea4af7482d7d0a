; Sets up the thread pool of an exported library, as Python does for a built kernel.
;
; There the functions of pool.ll, and these, begin with "tensorir1_" and are weak, so that all the
; modules of a C program share one pool. Their types and meanings are therefore fixed: a pool that
; changes them takes another number.

; A loaded module is not linked with the others, so `load_module` points this at the first one's.
@tensorir_chosen_pool = global ptr @tensorir1_parallel

@once = internal global i64 0
@is.set = internal global i8 0
@variable = private constant [21 x i8] c"TENSORIR_NUM_THREADS\00"
@number = private constant [9 x i8] c"%18ld %c\00"
@quota.path = private constant [23 x i8] c"/sys/fs/cgroup/cpu.max\00"
@quota.form = private constant [12 x i8] c"%18ld %18ld\00"
@reading = private constant [3 x i8] c"re\00"

declare i32 @tensorir1_parallel(ptr, ptr, i64)
declare void @tensorir1_reset_pool()
declare void @tensorir1_set_threads(i64)
declare i32 @pthread_once(ptr, ptr)
declare i32 @pthread_atfork(ptr, ptr, ptr)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare ptr @getenv(ptr)
declare i32 @sscanf(ptr, ptr, ...)
declare ptr @fopen(ptr, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @fclose(ptr)

define i32 @tensorir_parallel(ptr %task, ptr %closure, i64 %extent) nounwind {
  %parallel = load ptr, ptr @tensorir_chosen_pool
  %status = tail call i32 %parallel(ptr %task, ptr %closure, i64 %extent)
  ret i32 %status
}

; Whether the pool is ready. It is not if TENSORIR_NUM_THREADS is malformed.
define i1 @tensorir1_start_pool() nounwind {
  call i32 @pthread_once(ptr @once, ptr @start)
  %flag = load atomic i8, ptr @is.set monotonic, align 1
  %is.set = icmp ne i8 %flag, 0
  ret i1 %is.set
}

define void @tensorir1_choose_threads(i32 %count) nounwind {
  call i32 @pthread_once(ptr @once, ptr @start)
  %wide = zext i32 %count to i64
  call void @tensorir1_set_threads(i64 %wide)
  store atomic i8 1, ptr @is.set monotonic, align 1
  ret void
}

define internal void @start() nounwind {
entry:
  %asked.at = alloca i64
  %rest = alloca i8
  call void @tensorir1_reset_pool()
  call i32 @pthread_atfork(ptr null, ptr null, ptr @tensorir1_reset_pool)
  %text = call ptr @getenv(ptr @variable)
  %unset = icmp eq ptr %text, null
  br i1 %unset, label %usual, label %read
read:
  store i64 0, ptr %asked.at
  %fields = call i32 (ptr, ptr, ...) @sscanf(ptr %text, ptr @number, ptr %asked.at, ptr %rest)
  switch i32 %fields, label %done [ i32 -1, label %usual
                                    i32 1, label %judge ]
judge:
  %asked = load i64, ptr %asked.at
  %less = sub i64 %asked, 1
  %allowed = icmp ult i64 %less, 1024
  br i1 %allowed, label %set, label %done
usual:
  %cores = call i64 @cores()
  %quota = call i64 @quota()
  %least = call i64 @llvm.umin(i64 %cores, i64 %quota)
  br label %set
set:
  %count = phi i64 [ %asked, %judge ], [ %least, %usual ]
  call void @tensorir1_set_threads(i64 %count)
  store atomic i8 1, ptr @is.set monotonic, align 1
  br label %done
done:
  ret void
}

; How many cores the process may run on.
define internal i64 @cores() nounwind {
entry:
  %mask = alloca [128 x i64]
  store [128 x i64] zeroinitializer, ptr %mask
  call i32 @sched_getaffinity(i32 0, i64 1024, ptr %mask)
  br label %loop
loop:
  %i = phi i64 [ 0, %entry ], [ %next, %loop ]
  %before = phi i64 [ 0, %entry ], [ %count, %loop ]
  %word.at = getelementptr i64, ptr %mask, i64 %i
  %word = load i64, ptr %word.at
  %bits = call i64 @llvm.ctpop(i64 %word)
  %count = add i64 %before, %bits
  %next = add i64 %i, 1
  %finished = icmp eq i64 %next, 128
  br i1 %finished, label %done, label %loop
done:
  %some = call i64 @llvm.umax(i64 %count, i64 1)
  ret i64 %some
}

; The container's CPU quota in cores, rounded up; at most 1024.
define internal i64 @quota() nounwind {
entry:
  %time.at = alloca i64
  %period.at = alloca i64
  %file = call ptr @fopen(ptr @quota.path, ptr @reading)
  %absent = icmp eq ptr %file, null
  br i1 %absent, label %unlimited, label %read
read:
  %fields = call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @quota.form, ptr %time.at, ptr %period.at)
  call i32 @fclose(ptr %file)
  %limited = icmp eq i32 %fields, 2
  br i1 %limited, label %divide, label %unlimited
divide:
  %time = load i64, ptr %time.at
  %stated = load i64, ptr %period.at
  %period = call i64 @llvm.umax(i64 %stated, i64 1)
  %less = sub i64 %time, 1
  %whole = udiv i64 %less, %period
  %bounded = call i64 @llvm.umin(i64 %whole, i64 1023)
  %cores = add i64 %bounded, 1
  ret i64 %cores
unlimited:
  ret i64 1024
}
