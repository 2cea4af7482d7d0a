; Memory for the temporaries that are too large for the stack.
;
; A thread releases its temporaries in the reverse of the order that it acquired them in, so a
; stack of spare blocks gives each temporary of a repeated call the block that it had last time:
; no lock, no search, no page fault. A thread keeps at most 1 GiB, and frees it when it ends.

; The 64 bytes before a block's data: the next spare block, this block's size, and the sizes of
; this block and all the later ones together.
%Block = type { ptr, i64, i64 }

@key = internal global i64 0 ; the thread-specific pointer to the top spare block

declare i32 @pthread_key_create(ptr, ptr)
declare ptr @pthread_getspecific(i64)
declare i32 @pthread_setspecific(i64, ptr)
declare i32 @posix_memalign(ptr, i64, i64)
declare i32 @madvise(ptr, i64, i32)
declare void @free(ptr)

define void @tensorir_start_workspace() nounwind {
  call i32 @pthread_key_create(ptr @key, ptr @free_spares)
  ret void
}

define internal void @free_spares(ptr %top) nounwind {
entry:
  br label %loop
loop:
  %block = phi ptr [ %top, %entry ], [ %next, %loop ]
  %next = load ptr, ptr %block
  call void @free(ptr %block)
  %last = icmp eq ptr %next, null
  br i1 %last, label %done, label %loop
done:
  ret void
}

; `bytes` of memory aligned to 64, or null.
define ptr @tensorir_acquire(i64 %bytes) nounwind {
entry:
  %fresh.at = alloca ptr
  %needed = add i64 %bytes, 64
  %absurd = icmp ugt i64 %bytes, 1099511627776
  br i1 %absurd, label %refuse, label %look
look:
  %key = load i64, ptr @key
  %top = call ptr @pthread_getspecific(i64 %key)
  %none = icmp eq ptr %top, null
  br i1 %none, label %allocate, label %pop
pop:
  %next = load ptr, ptr %top
  call i32 @pthread_setspecific(i64 %key, ptr %next)
  %size.at = getelementptr %Block, ptr %top, i64 0, i32 1
  %size = load i64, ptr %size.at
  %fits = icmp uge i64 %size, %needed
  br i1 %fits, label %give, label %discard
discard:
  call void @free(ptr %top)
  br label %allocate
allocate:
  ; From 1 MiB on, a block is made of whole huge pages, which spares the TLB.
  %large = icmp uge i64 %needed, 1048576
  %unit = select i1 %large, i64 2097152, i64 64
  %mask = sub i64 %unit, 1
  %padded = add i64 %needed, %mask
  %keep = xor i64 %mask, -1
  %rounded = and i64 %padded, %keep
  %error = call i32 @posix_memalign(ptr %fresh.at, i64 %unit, i64 %rounded)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %refuse, label %label
label:
  %fresh = load ptr, ptr %fresh.at
  br i1 %large, label %advise, label %measure
advise:
  call i32 @madvise(ptr %fresh, i64 %rounded, i32 14) ; MADV_HUGEPAGE; other systems decline it
  br label %measure
measure:
  %fresh.size.at = getelementptr %Block, ptr %fresh, i64 0, i32 1
  store i64 %rounded, ptr %fresh.size.at
  br label %give
give:
  %block = phi ptr [ %top, %pop ], [ %fresh, %measure ]
  %data = getelementptr i8, ptr %block, i64 64
  ret ptr %data
refuse:
  ret ptr null
}

define void @tensorir_release(ptr %data) nounwind {
entry:
  %block = getelementptr i8, ptr %data, i64 -64
  %size.at = getelementptr %Block, ptr %block, i64 0, i32 1
  %size = load i64, ptr %size.at
  %key = load i64, ptr @key
  %top = call ptr @pthread_getspecific(i64 %key)
  %none = icmp eq ptr %top, null
  br i1 %none, label %decide, label %count
count:
  %spare.at = getelementptr %Block, ptr %top, i64 0, i32 2
  %spare = load i64, ptr %spare.at
  %sum = add i64 %spare, %size
  br label %decide
decide:
  %total = phi i64 [ %size, %entry ], [ %sum, %count ]
  %too.much = icmp ugt i64 %total, 1073741824
  br i1 %too.much, label %discard, label %push
push:
  store ptr %top, ptr %block
  %total.at = getelementptr %Block, ptr %block, i64 0, i32 2
  store i64 %total, ptr %total.at
  call i32 @pthread_setspecific(i64 %key, ptr %block)
  ret void
discard:
  call void @free(ptr %block)
  ret void
}
