import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.util.*;
import java.util.regex.Pattern;
import javax.security.auth.callback.Callback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallback;
import org.apache.kafka.common.security.oauthbearer.internals.secured.BasicOAuthBearerToken;

/** Takes a token of the form that MSK asks for, signed for eu-west-1. The access key's id is the user. */
public class MskLogins implements AuthenticateCallbackHandler {
    private static final Pattern SIGNED = Pattern.compile(
        "Action=kafka-cluster:Connect&.*X-Amz-Credential=(\\w+)/\\d+/eu-west-1/kafka-cluster/.*X-Amz-Signature=.*");

    public void configure(Map<String, ?> settings, String mechanism, List<AppConfigurationEntry> entries) {}

    public void close() {}

    public void handle(Callback[] callbacks) {
        if (callbacks[0] instanceof OAuthBearerValidatorCallback login) {
            var url = new String(Base64.getUrlDecoder().decode(login.tokenValue()), StandardCharsets.UTF_8);
            var found = SIGNED.matcher(URI.create(url).getQuery());
            if (found.matches()) {
                var expiry = System.currentTimeMillis() + 900_000;
                login.token(new BasicOAuthBearerToken(url, Set.of(), expiry, found.group(1), null));
            } else {
                login.error("invalid_token", null, null);
            }
        }
    }
}
