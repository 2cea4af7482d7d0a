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
@cgroups.path = private constant [18 x i8] c"/proc/self/cgroup\00"
@v2.path = private constant [25 x i8] c"/sys/fs/cgroup%s/cpu.max\00"
@v1.time.path = private constant [38 x i8] c"/sys/fs/cgroup/cpu%s/cpu.cfs_quota_us\00"
@v1.period.path = private constant [39 x i8] c"/sys/fs/cgroup/cpu%s/cpu.cfs_period_us\00"
@controller = private constant [6 x i8] c",cpu,\00"
@newline = private constant [2 x i8] c"\0A\00"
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
declare ptr @fgets(ptr, i32, ptr)
declare i32 @fclose(ptr)
declare i32 @snprintf(ptr, i64, ptr, ...)
declare ptr @strchr(ptr, i32)
declare ptr @strrchr(ptr, i32)
declare ptr @strstr(ptr, ptr)
declare i64 @strcspn(ptr, ptr)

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

; The CPU time that the process's cgroups (v1 or v2) allow, in cores, rounded up; at most 1024.
; This is `system.cpu_quota`. Each line of the file is "number:controllers:group".
define internal i64 @quota() nounwind {
entry:
  %line = alloca [4096 x i8]
  %file = call ptr @fopen(ptr @cgroups.path, ptr @reading)
  %absent = icmp eq ptr %file, null
  br i1 %absent, label %unlimited, label %next
next:
  %least = phi i64 [ 1024, %entry ], [ %least, %first ], [ %least, %second ], [ %least, %choose ], [ %lower, %use ]
  %read = call ptr @fgets(ptr %line, i32 4096, ptr %file)
  %finished = icmp eq ptr %read, null
  br i1 %finished, label %done, label %first
first:
  %length = call i64 @strcspn(ptr %line, ptr @newline)
  %end = getelementptr i8, ptr %line, i64 %length
  store i8 0, ptr %end
  %before = call ptr @strchr(ptr %line, i32 58) ; ":"
  %no.first = icmp eq ptr %before, null
  br i1 %no.first, label %next, label %second
second:
  %controllers = getelementptr i8, ptr %before, i64 1
  %after = call ptr @strchr(ptr %controllers, i32 58)
  %no.second = icmp eq ptr %after, null
  br i1 %no.second, label %next, label %choose
choose:
  store i8 44, ptr %before ; Now each controller is between commas.
  store i8 44, ptr %after
  %cpu = call ptr @strstr(ptr %before, ptr @controller)
  %is.found = icmp ne ptr %cpu, null
  %is.controller = icmp ult ptr %cpu, %after
  %is.v1 = and i1 %is.found, %is.controller
  %is.v2 = icmp eq ptr %controllers, %after
  %applies = or i1 %is.v1, %is.v2
  br i1 %applies, label %use, label %next
use:
  %group = getelementptr i8, ptr %after, i64 1
  %cores = call i64 @inherited_quota(ptr %group, i1 %is.v1)
  %lower = call i64 @llvm.umin(i64 %least, i64 %cores)
  br label %next
done:
  call i32 @fclose(ptr %file)
  ret i64 %least
unlimited:
  ret i64 1024
}

; The least quota of a group and its ancestors. It overwrites the group's name.
define internal i64 @inherited_quota(ptr %group, i1 %is.v1) nounwind {
entry:
  %time.at = alloca i64
  %period.at = alloca i64
  %unused = alloca i64
  br label %loop
loop:
  %before = phi i64 [ 1024, %entry ], [ %least, %parent ]
  store i64 0, ptr %time.at
  store i64 0, ptr %period.at
  br i1 %is.v1, label %v1, label %v2
v1:
  call void @read_numbers(ptr @v1.time.path, ptr %group, ptr %time.at, ptr %unused)
  call void @read_numbers(ptr @v1.period.path, ptr %group, ptr %period.at, ptr %unused)
  br label %divide
v2:
  call void @read_numbers(ptr @v2.path, ptr %group, ptr %time.at, ptr %period.at)
  br label %divide
divide:
  ; Without a limit, the time is -1 in v1, and "max" in v2.
  %time = load i64, ptr %time.at
  %stated = load i64, ptr %period.at
  %smaller = call i64 @llvm.smin(i64 %time, i64 %stated)
  %is.limited = icmp sgt i64 %smaller, 0
  %period = call i64 @llvm.umax(i64 %stated, i64 1)
  %less = sub i64 %time, 1
  %whole = udiv i64 %less, %period
  %rounded = add i64 %whole, 1
  %cores = select i1 %is.limited, i64 %rounded, i64 1024
  %least = call i64 @llvm.umin(i64 %before, i64 %cores)
  %slash = call ptr @strrchr(ptr %group, i32 47) ; "/"
  %is.root = icmp eq ptr %slash, null
  br i1 %is.root, label %done, label %parent
parent:
  store i8 0, ptr %slash
  br label %loop
done:
  ret i64 %least
}

; Reads up to two numbers from a group's file, if it exists.
define internal void @read_numbers(ptr %path.form, ptr %group, ptr %first, ptr %second) nounwind {
entry:
  %path = alloca [4200 x i8]
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %path, i64 4200, ptr %path.form, ptr %group)
  %file = call ptr @fopen(ptr %path, ptr @reading)
  %absent = icmp eq ptr %file, null
  br i1 %absent, label %done, label %read
read:
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @quota.form, ptr %first, ptr %second)
  call i32 @fclose(ptr %file)
  br label %done
done:
  ret void
}
