// The Java kernel. coppice_driver.py describes the messages.
//
// Cells run in JShell's local engine, so that one JVM both compiles and runs them.
import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.*;
import java.lang.reflect.Field;
import java.util.*;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicLong;
import java.util.stream.Collectors;
import jdk.jshell.*;

class Kernel {
    static final String IMPORTS =
        "io math net nio.file time util util.concurrent util.function util.regex util.stream";
    static final JShell shell = JShell.builder().executionEngine("local").build();
    static DataOutputStream reports;
    static volatile boolean interrupted;

    static List<String> receive(DataInputStream requests) throws IOException {
        var fields = new ArrayList<String>();
        for (int left = requests.readInt(); left > 0; left--)
            fields.add(new String(requests.readNBytes(requests.readInt()), UTF_8));
        return fields;
    }

    static void report(String kind, String... details) throws IOException {
        reports.writeInt(1 + details.length);
        for (int i = -1; i < details.length; i++) {
            byte[] bytes = (i < 0 ? kind : details[i]).getBytes(UTF_8);
            reports.writeInt(bytes.length);
            reports.write(bytes);
        }
        reports.flush();
    }

    static Field opened(Class<?> owner, String name) throws ReflectiveOperationException {
        Field field = owner.getDeclaredField(name);
        field.setAccessible(true);
        return field;
    }

    static void reseed(long seed) throws ReflectiveOperationException {
        var seeds = new SplittableRandom(seed);
        var holder = Class.forName("java.lang.Math$RandomNumberGeneratorHolder");
        ((Random) opened(holder, "randomNumberGenerator").get(null)).setSeed(seeds.nextLong());
        ((AtomicLong) opened(ThreadLocalRandom.class, "seeder").get(null)).set(seeds.nextLong());
        opened(Collections.class, "r").set(null, new Random(seeds.nextLong())); // That of shuffle.
    }

    // E2B gives Java its variables as system properties. Here System.getenv has them too.
    @SuppressWarnings("unchecked")
    static void changeEnv(String change) throws ReflectiveOperationException {
        var env = (Map<String, String>) opened(System.getenv().getClass(), "m").get(System.getenv());
        String[] parts = change.split("=", 2);
        if (parts.length == 2) {
            env.put(parts[0], parts[1]);
            System.setProperty(parts[0], parts[1]);
        } else {
            env.remove(change);
            System.clearProperty(change);
        }
    }

    static String[] compileError(String value, String source) {
        return new String[] {"CompilationError", value, "CompilationError: " + value + "\n" + source.strip()};
    }

    static String[] describe(Snippet rejected) {
        var messages = shell.diagnostics(rejected).filter(Diag::isError).map(each -> each.getMessage(null));
        return compileError(messages.collect(Collectors.joining("\n")), rejected.source());
    }

    static String[] describe(JShellException error) {
        if (error instanceof UnresolvedReferenceException unresolved) {
            var user = unresolved.getSnippet();
            String missing = shell.unresolvedDependencies(user).collect(Collectors.joining(", "));
            if (missing.isEmpty())
                return describe(user);
            return compileError(user.name() + " needs what is not declared: " + missing, user.source());
        }
        var lines = new ArrayList<String>();
        for (Throwable each = error; each instanceof EvalException thrown; each = each.getCause()) {
            String message = thrown.getMessage() == null ? "" : ": " + thrown.getMessage();
            lines.add((each == error ? "" : "Caused by: ") + thrown.getExceptionClassName() + message);
            for (var frame : thrown.getStackTrace())
                lines.add("\tat " + frame.toString().replaceFirst("^\\.(do_it\\$)?", ""));
        }
        String name = ((EvalException) error).getExceptionClassName().replaceFirst(".*[.$]", "");
        return new String[] {name, Objects.toString(error.getMessage(), ""), String.join("\n", lines)};
    }

    // Declarations and assignments have no result. JShell gives a string as a literal, and E2B as it is.
    static String[] resultOf(SnippetEvent event) {
        String value = event.value(), type = "";
        var kind = event.snippet().subKind();
        if (kind == Snippet.SubKind.TEMP_VAR_EXPRESSION_SUBKIND)
            type = ((VarSnippet) event.snippet()).typeName();
        else if (kind != Snippet.SubKind.ASSIGNMENT_SUBKIND && event.snippet() instanceof ExpressionSnippet e)
            type = e.typeName();
        if (type.isEmpty() || value == null || value.equals("null"))
            return new String[0];
        return new String[] {
            type.equals("String") ? value.substring(1, value.length() - 1).translateEscapes() : value};
    }

    // JShell takes one declaration or statement at a time.
    static String[] evaluate(String code) {
        String[] outcome = {};
        while (!interrupted && !code.isBlank()) {
            var next = shell.sourceCodeAnalysis().analyzeCompletion(code);
            if (next.completeness() == SourceCodeAnalysis.Completeness.EMPTY)
                break;
            // The compiler says what is wrong with an unfinished one.
            boolean isWhole = next.completeness().isComplete();
            for (var event : shell.eval(isWhole ? next.source() : code)) {
                if (event.causeSnippet() != null)
                    continue;
                if (event.exception() != null)
                    return describe(event.exception());
                if (event.status() == Snippet.Status.REJECTED)
                    return describe(event.snippet());
                outcome = resultOf(event);
            }
            code = isWhole ? next.remaining() : "";
        }
        return outcome;
    }

    static void answer(String code) {
        String[] outcome;
        try {
            outcome = evaluate(code);
        } catch (RuntimeException | Error error) {
            outcome = new String[] {error.getClass().getSimpleName(), "" + error.getMessage(), "" + error};
        }
        System.out.flush();
        System.err.flush();
        try {
            report("end", outcome);
        } catch (IOException error) {
            System.exit(1);
        }
    }

    public static void main(String[] pipes) throws Exception {
        var requests = new DataInputStream(new FileInputStream(pipes[0]));
        reports = new DataOutputStream(new BufferedOutputStream(new FileOutputStream(pipes[1])));
        System.getenv().forEach(System.getProperties()::putIfAbsent);
        for (String name : IMPORTS.split(" "))
            shell.eval("import java." + name + ".*;");

        for (var cell = new Thread();;) {
            List<String> request = receive(requests);
            interrupted = request.get(0).equals("interrupt");
            // Stopping does nothing while JShell compiles, so it is repeated.
            for (; cell.isAlive(); cell.join(50))
                if (interrupted)
                    shell.stop();
            if (interrupted)
                continue;
            if (!request.get(2).isEmpty())
                reseed(Long.parseLong(request.get(2)));
            for (String change : request.subList(3, request.size()))
                changeEnv(change);
            report("start");
            cell = new Thread(() -> answer(request.get(1)), "cell");
            cell.start();
        }
    }
}
