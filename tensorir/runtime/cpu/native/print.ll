; Prints text and numbers: to Python's sys.stdout once printing.py has set a writer, and otherwise
; to C's stdout. interpreter/printing.py formats numbers in the same way.

@print.writer = internal global ptr null
@print.scientific = private constant [5 x i8] c"%.*e\00"
@print.fixed = private constant [5 x i8] c"%.*f\00"

declare i32 @snprintf(ptr, i64, ptr, ...)
declare double @strtod(ptr, ptr)
declare ptr @strchr(ptr, i32)
declare i32 @atoi(ptr)
declare i32 @putchar(i32)
declare i32 @fflush(ptr)

define void @tensorir_print_to(ptr %writer) nounwind {
  store ptr %writer, ptr @print.writer
  ret void
}

define void @tensorir_print_text(ptr %text, i32 %length) nounwind {
start:
  %writer = load ptr, ptr @print.writer
  %is.c = icmp eq ptr %writer, null
  br i1 %is.c, label %test, label %python
python:
  call void %writer(ptr %text, i32 %length)
  ret void
test:
  %count = phi i32 [0, %start], [%next, %put]
  %has.more = icmp slt i32 %count, %length
  br i1 %has.more, label %put, label %done
put:
  %at = getelementptr i8, ptr %text, i32 %count
  %byte = load i8, ptr %at
  %character = zext i8 %byte to i32
  call i32 @putchar(i32 %character)
  %next = add i32 %count, 1
  br label %test
done:
  call i32 @fflush(ptr null)
  ret void
}

; The widest number, 1e308 with the format "%+99.99f", has 410 characters.
define void @tensorir_print_integer(ptr %format, i64 %value) nounwind {
  %text = alloca [512 x i8]
  %length = call i32 (ptr, i64, ptr, ...) @snprintf(ptr %text, i64 512, ptr %format, i64 %value)
  call void @tensorir_print_text(ptr %text, i32 %length)
  ret void
}

define void @tensorir_print_float(ptr %format, double %value) nounwind {
  %text = alloca [512 x i8]
  %length = call i32 (ptr, i64, ptr, ...) @snprintf(ptr %text, i64 512, ptr %format, double %value)
  call void @tensorir_print_text(ptr %text, i32 %length)
  ret void
}

; As Python's repr, with the fewest digits that give the value back in its own type.
define void @tensorir_print_shortest(double %value, i32 %bits) nounwind {
start:
  %text = alloca [64 x i8]
  %is.double = icmp eq i32 %bits, 64
  br label %try
try:
  %digits = phi i32 [0, %start], [%more, %try]
  %length = call i32 (ptr, i64, ptr, ...) @snprintf(ptr %text, i64 64, ptr @print.scientific, i32 %digits, double %value)
  %short = call double @strtod(ptr %text, ptr null)
  %single = fptrunc double %short to float
  %widened = fpext float %single to double
  %back = select i1 %is.double, double %short, double %widened
  %is.same = fcmp ueq double %back, %value
  %is.last = icmp eq i32 %digits, 16
  %is.found = or i1 %is.same, %is.last
  %more = add i32 %digits, 1
  br i1 %is.found, label %found, label %try
found:
  %letter = call ptr @strchr(ptr %text, i32 101) ; "e", which inf and nan lack
  %is.special = icmp eq ptr %letter, null
  br i1 %is.special, label %as.is, label %finite
finite:
  %after = getelementptr i8, ptr %letter, i32 1
  %exponent = call i32 @atoi(ptr %after)
  %shifted = add i32 %exponent, 4
  %is.moderate = icmp ult i32 %shifted, 20 ; from 1e-4 to below 1e16
  br i1 %is.moderate, label %fixed, label %as.is
fixed:
  %needed = sub i32 %digits, %exponent
  %is.whole = icmp slt i32 %needed, 1
  %decimals = select i1 %is.whole, i32 1, i32 %needed
  %fixed.length = call i32 (ptr, i64, ptr, ...) @snprintf(ptr %text, i64 64, ptr @print.fixed, i32 %decimals, double %short)
  call void @tensorir_print_text(ptr %text, i32 %fixed.length)
  ret void
as.is:
  call void @tensorir_print_text(ptr %text, i32 %length)
  ret void
}
