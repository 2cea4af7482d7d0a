; Records why a kernel stops. Several threads may fail at once; the first one is reported.

%Outcome = type { ptr, i64, i64, i64, i64 } ; as in abi.py

define void @tensorir_fail(ptr %outcome, ptr %message, i64 %kind, i64 %first, i64 %second) nounwind {
  %claim = cmpxchg ptr %outcome, ptr null, ptr %message monotonic monotonic
  %won = extractvalue { ptr, i1 } %claim, 1
  br i1 %won, label %record, label %done
record:
  %kind.at = getelementptr %Outcome, ptr %outcome, i64 0, i32 1
  %first.at = getelementptr %Outcome, ptr %outcome, i64 0, i32 2
  %second.at = getelementptr %Outcome, ptr %outcome, i64 0, i32 3
  store i64 %kind, ptr %kind.at
  store i64 %first, ptr %first.at
  store i64 %second, ptr %second.at
  br label %done
done:
  ret void
}
