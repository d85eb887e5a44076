# Fails if OBJECTS export a function outside the namespace ISA. Such a function, an inline one from
# the standard library say, could replace the baseline copy and crash an older processor.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECTS}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]+" functions "${symbols}")
if(NOT functions)
  message(FATAL_ERROR "Found no functions in ${OBJECTS}")
endif()
string(LENGTH ${ISA} length)
list(FILTER functions EXCLUDE REGEX "${length}${ISA}|__clang_call_terminate")
if(functions)
  message(FATAL_ERROR "Compiled for ${ISA}, but outside its namespace: ${functions}")
endif()
