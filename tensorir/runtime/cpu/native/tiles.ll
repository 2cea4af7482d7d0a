; Linux kills a thread that touches AMX's tile registers before its process has asked for them.
; The permission is the whole process's, and a forked child keeps it. A refusal is not remembered,
; since its cause may be a signal stack that is later replaced.

@has_tiles = internal global i32 0

declare i64 @syscall(i64, ...)

; 1 if the process may use the tiles, and otherwise 0.
define i32 @tensorir_request_tiles() nounwind {
  %known = load atomic i32, ptr @has_tiles acquire, align 4
  %is_known = icmp ne i32 %known, 0
  br i1 %is_known, label %granted, label %ask
ask:
  ; arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
  %status = call i64 (i64, ...) @syscall(i64 158, i64 u0x1023, i64 18)
  %is_granted = icmp eq i64 %status, 0
  br i1 %is_granted, label %remember, label %refused
remember:
  store atomic i32 1, ptr @has_tiles release, align 4
  br label %granted
granted:
  ret i32 1
refused:
  ret i32 0
}
